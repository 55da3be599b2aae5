"""Lightning on a small bf16 model: python -m examples.with_lightning"""

from __future__ import annotations

from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import fusestep
from examples.gpt import GPT, batch, read_text

OPTIONS = {"lr": 3e-3, "max_grad_norm": 1.0, "weight_format": "master24", "state_format": "int8"}


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT(width=32, layers=1)

    def training_step(self, text: torch.Tensor) -> torch.Tensor:
        loss = self.model(text)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> fusestep.AdamW:
        return fusestep.AdamW(self.parameters(), **OPTIONS)


def train(folder: Path, steps: int = 20, resume: Path | None = None) -> torch.nn.Module:
    torch.manual_seed(0)
    module = Module()
    trainer = lightning.Trainer(  # fusestep clips, so there is no gradient_clip_val
        max_epochs=2,
        precision="bf16-true",
        devices=1,
        logger=False,
        callbacks=ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    )
    data = torch.utils.data.DataLoader(batch(read_text(), 0, size=8 * (steps // 2), context=32), batch_size=8)
    trainer.fit(module, data, ckpt_path=resume)
    return module


if __name__ == "__main__":
    train(Path("out/lightning"))
