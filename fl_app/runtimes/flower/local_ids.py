"""The ids that a SuperLink would give, for a grid that works without one."""

from flwr.app import Message
from flwr.supercore.task_identity import TaskIdentity

SERVER_ID = 1  # of the server as a node; it also serves as the id of the run


def act_as_server() -> None:
    """Let this process create messages, which Flower allows only within a run."""
    TaskIdentity.run_id = SERVER_ID
    TaskIdentity.node_id = SERVER_ID
    TaskIdentity.task_id = SERVER_ID


def set_message_id(message: Message, message_id: str) -> None:
    """The id has no public setter, so Flower's own grids set it in this way too."""
    message.metadata.__dict__["_message_id"] = message_id
