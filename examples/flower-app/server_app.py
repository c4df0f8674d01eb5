"""An ordinary ServerApp, with FSMGDA in place of FedAvg."""

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from task import Net

from fedpareto.strategies import FSMGDA

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    strategy = FSMGDA(objectives=["digit", "odd"])
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(Net().state_dict()),
        num_rounds=context.run_config["rounds"],
        train_config=ConfigRecord({"lr": context.run_config["lr"]}),
    )
    torch.save(result.arrays.to_torch_state_dict(), context.run_config["out"])
