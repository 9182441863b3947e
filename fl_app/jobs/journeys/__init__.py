"""The parts of the journey task: an event log, its questions and its inputs."""
