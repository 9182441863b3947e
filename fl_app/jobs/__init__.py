"""The jobs, one folder each. `task._target_` names them, and nothing else imports them."""
