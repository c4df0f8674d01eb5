"""An Experiment on a Flower federation: Flower's own loop, with fedpareto's strategy and clients.

For checkpoints and a run folder, use `server = fedpareto.server.server_app(experiment)` instead.
"""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from safetensors.torch import save_file

from fedpareto import Experiment
from fedpareto.client import client_app
from fedpareto.strategies import FSMGDA

experiment = Experiment(data={"source": "multi-digits", "clients": ["north", "south"]})

# Each SuperNode says who it is: --node-config 'name="north" state="/var/lib/fedpareto"'
client = client_app()
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    result = FSMGDA(experiment).start(grid, ArrayRecord(), context.run_config["rounds"])
    save_file(result.arrays.to_torch_state_dict(), context.run_config["out"])
