"""The mailbox by itself. tests/deployment has it in a real SuperLink, with signatures."""

import asyncio
import socket
import threading

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, runtime_pb2

from fl_app.deployment import authority, kits
from fl_app.runtimes.flower import mailbox_wire, superlink
from fl_app.runtimes.flower.fleet import FleetNode
from fl_app.runtimes.flower.local_ids import act_as_server, set_message_id
from fl_app.runtimes.services import LOOPBACK, free_port

ALDER, BIRCH = 7, 8


class Calls:
    def __init__(self):
        transport = httpx.ASGITransport(superlink.Mailbox(None))
        self._client = httpx.AsyncClient(transport=transport, base_url="http://mailbox")
        self.runner = asyncio.Runner()

    def post(self, message):
        request = runtime_pb2.PushAppMessagesRequest(messages_list=[message_to_proto(message)])
        self._call(mailbox_wire.POST, request)

    def collect(self, message):
        request = runtime_pb2.PullAppMessagesRequest(message_ids=[message.metadata.message_id])
        response = runtime_pb2.PullAppMessagesResponse.FromString(
            self._call(mailbox_wire.COLLECT, request)
        )
        return list(map(message_from_proto, response.messages_list))

    def swap(self, node, reply=None, process="first", plan=""):
        replies = [message_to_proto(reply)] if reply else []
        request = fleet_pb2.PushMessagesRequest(messages_list=replies)
        query = {
            "node": node,
            "process": process,
            "plan": mailbox_wire.plan_hash(plan),
        }
        response = fleet_pb2.PullMessagesResponse.FromString(
            self._call(mailbox_wire.SWAP, request, query)
        )
        return list(map(message_from_proto, response.messages_list))

    def _call(self, route, request, query=None):
        call = self._client.post(route, content=request.SerializeToString(), params=query)
        return self.runner.run(call).raise_for_status().content


@pytest.fixture
def mailbox(monkeypatch):
    async def believe(request):
        return int(request.query_params["node"])

    monkeypatch.setattr(superlink, "_authenticate", believe)
    monkeypatch.setattr(superlink, "_SITE_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(superlink, "_SERVER_WAIT_SECONDS", 0.01)
    calls = Calls()
    with calls.runner:
        yield calls


@pytest.fixture
def message(mailbox):
    """Posted to alder."""
    act_as_server()
    message = Message(RecordDict({"ask": ConfigRecord({"plan": "the plan"})}), ALDER, "query")
    set_message_id(message, "one")
    mailbox.post(message)
    return message


def reply(message, text):
    return Message(RecordDict({"said": ConfigRecord({"text": text})}), reply_to=message)


def test_every_call_can_be_repeated(mailbox, message):
    assert len(mailbox.swap(ALDER)) == len(mailbox.swap(ALDER)) == 1
    assert mailbox.collect(message) == []
    for text in ("first", "second"):
        assert mailbox.swap(ALDER, reply(message, text)) == []
        mailbox.post(message)
        assert mailbox.collect(message)[0].content["said"]["text"] == "first"


def test_a_message_is_for_its_site_alone(mailbox, message):
    assert mailbox.swap(BIRCH, reply(message, "from birch")) == []
    assert mailbox.collect(message) == []


def test_a_restarted_site_does_not_answer_a_message_twice(mailbox, message):
    mailbox.swap(ALDER)
    assert mailbox.swap(ALDER, process="second") == []
    assert mailbox.collect(message)[0].has_error()


def test_a_message_that_the_run_no_longer_asks_about_is_held_back(mailbox, message, monkeypatch):
    monkeypatch.setattr(superlink, "_DELIVER_SECONDS", 0)
    assert mailbox.swap(ALDER) == []


def test_the_plan_travels_only_to_a_site_that_lacks_it(mailbox, message):
    for held, sent in [("the plan", ""), ("an older plan", "the plan")]:
        assert mailbox.swap(ALDER, plan=held)[0].content["ask"]["plan"] == sent


def test_a_site_goes_through_https_proxy(tmp_path, monkeypatch):
    server = f"localhost:{free_port()}"
    kits.provision(tmp_path, server, ["alder"], {})
    kit = tmp_path / "alder"
    heard = []

    def refuse(proxy):
        with proxy.accept()[0] as connection:
            heard.append(connection.recv(1024))

    with socket.create_server((LOOPBACK, 0)) as proxy:
        for name in ("no_proxy", "NO_PROXY", "https_proxy", "all_proxy", "ALL_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTPS_PROXY", f"http://{LOOPBACK}:{proxy.getsockname()[1]}")
        threading.Thread(target=refuse, args=[proxy], daemon=True).start()
        key = authority.read_private_key(kit / "site.key")
        with pytest.raises(httpx.HTTPError):
            FleetNode(server, kit / "ca.crt", key, kit / "id")._activate()
    assert heard[0].startswith(f"CONNECT {server} ".encode())
