"""What the mailbox in the SuperLink, the server's grid and a kit's site agree on."""

import hashlib

from flwr.proto.message_pb2 import Message
from flwr.proto.recorddict_pb2 import ConfigRecordValue

# For sites. The proxy publishes these, and each call is signed like any other of the Fleet API.
SWAP = "/v1/fleet/swap-messages"
RUN_STATUS = "/v1/fleet/get-run-status"
# For the ServerApp, on loopback.
POST = "/v1/mailbox/post"
COLLECT = "/v1/mailbox/collect"

# A node counts as gone after twice this. Flower's own SuperNode always gives 30, so the interval
# also tells the server that a node is a kit's site, which uses the mailbox.
HEARTBEAT_SECONDS = 10


def plan_of(message: Message) -> ConfigRecordValue | None:
    """The message's plan, in place. It holds the schema, and seldom changes."""
    for record in message.content.items:
        if record.key != "ask":
            continue
        for item in record.config_record.items:
            if item.key == "plan":
                return item.value
    return None


def plan_hash(plan: str) -> str:
    """How a site names the plan that it already has."""
    return hashlib.sha256(plan.encode()).hexdigest()
