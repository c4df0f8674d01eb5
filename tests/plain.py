"""Ways to run an ordinary Flower app: in this process, and on a federation of its own."""

import shlex
import sys
from pathlib import Path

from fedpareto.core.protocol.flower import NamedGrid, from_bytes, to_bytes
from tests.processes import offline


class PlainGrid(NamedGrid):
    """Each node is a function from a message to its reply, or to None. Replies come reversed."""

    def __init__(self, nodes, evaluates=True):
        super().__init__()
        self.nodes, self.evaluates, self.sent = dict(enumerate(nodes, 2)), evaluates, []

    def get_node_ids(self):
        return list(self.nodes)

    def name_of(self, node_id):
        return None

    def send_and_receive(self, messages, *, timeout=None):
        self.push_messages(messages := list(messages))
        self.sent += messages
        due = [m for m in messages if self.evaluates or m.metadata.message_type == "train"]
        replies = [self.nodes[m.metadata.dst_node_id](from_bytes(to_bytes(m))) for m in due]
        return [reply for reply in reversed(replies) if reply is not None]


def flwr_run(app, node_configs, run_config):
    """Start a SuperLink and a SuperNode for each config, and return what `flwr run` prints."""
    Path("config.toml").write_text('[superlink.own]\naddress = "127.0.0.1:8000"\ninsecure = true\n')
    script = f"""
        export PATH={Path(sys.executable).parent}:$PATH FLWR_HOME={Path.cwd()}
        export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1
        flower-superlink --insecure >link.log 2>&1 & started=$!
        trap 'kill $started' EXIT
        port=9094
        for config in {shlex.join(node_configs)}; do
            port=$((port + 1))
            flower-supernode --insecure --superlink 127.0.0.1:8000 --port $port \\
                --node-config "$config" >$port.log 2>&1 &
            started="$started $!"
        done
        for try in $(seq 60); do (: </dev/tcp/127.0.0.1/8000) 2>/dev/null && break; sleep 1; done
        flwr run {app} own --stream --run-config {shlex.quote(run_config)}
    """
    return offline("bash", "-c", script)
