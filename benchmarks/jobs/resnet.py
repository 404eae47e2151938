"""Fine-tune a pretrained ResNet-50 on handwritten digits: `resnet.py learnlite` or `resnet.py lightning`."""

import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from transformers import ResNetModel

EPOCHS, BATCH_SIZE, RATE = 2, 16, 3e-4


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = ResNetModel.from_pretrained("microsoft/resnet-50").train(), nn.Linear(2048, 10)

    def forward(self, images):
        return self.head(self.body(images).pooler_output.flatten(1))


def with_learnlite(model, train_dl, valid_dl):
    from learnlite import Checkpoint, DataBunch, Learner, accuracy

    learn = Learner(DataBunch(train_dl, valid_dl), model, loss_func=F.cross_entropy, metrics=[accuracy])
    learn.to_distributed().fit(EPOCHS, RATE, callbacks=[Checkpoint(keep=1)])
    learn.save("final")


def with_lightning(model, train_dl, valid_dl):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch, _):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch, _):
            output, target = self.model(batch[0]), batch[1]
            hits = output.argmax(1) == target
            self.log_dict({"loss": F.cross_entropy(output, target), "accuracy": hits.float().mean()}, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), RATE)

    trainer = L.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=EPOCHS, num_sanity_val_steps=0)
    trainer.fit(Module(), train_dl, valid_dl)
    trainer.save_checkpoint("final.ckpt")


torch.manual_seed(0)
digits = load_digits()
images = F.interpolate(torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, 32).repeat(1, 3, 1, 1)
train, valid = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])
loaders = DataLoader(train, BATCH_SIZE, shuffle=True, drop_last=True), DataLoader(valid, BATCH_SIZE)
{"learnlite": with_learnlite, "lightning": with_lightning}[sys.argv[1]](Classifier(), *loaders)
