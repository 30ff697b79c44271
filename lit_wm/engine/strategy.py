"""Lightning's DDP strategy, without the DistributedDataParallel wrapper."""

from lightning.pytorch.strategies import DDPStrategy


class FlatDDPStrategy(DDPStrategy):
    """`Updater` all-reduces the gradients, because DDP's reducer supports neither several losses nor a CUDA graph."""

    def configure_ddp(self) -> None:
        assert self.model is not None
        weights = self.model.state_dict()
        self.model.load_state_dict(self.broadcast({name: tensor.cpu() for name, tensor in weights.items()}))
