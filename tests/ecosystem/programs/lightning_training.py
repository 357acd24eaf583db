"""Lightning and torchmetrics."""

import importlib
from functools import partial

import torch
from torch import nn

from ._inputs import filled, normal, tokens


def loader():
    x = normal(32, 4)
    rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    return torch.utils.data.DataLoader(rows, 8, shuffle=True)


def classifier():
    import lightning
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self, rate=0.01):
            super().__init__()
            self.save_hyperparameters()
            layers = nn.Linear(4, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2)
            self.net = filled(nn.Sequential(*layers)).train()
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
            self.example_input_array = torch.zeros(2, 4)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            self.accuracy(self(batch[0]), batch[1])
            self.log_dict({"loss": self.training_step(batch), "accuracy": self.accuracy})

        def predict_step(self, batch):
            return self(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    return Classifier


def trainer(epochs, **options):
    import lightning

    usual = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    return lightning.Trainer(max_epochs=epochs, **usual | options)


def resumed():
    """Fits, resumes from the last checkpoint, and predicts with the best one."""
    from lightning.pytorch import callbacks, loggers

    kind, best = classifier(), callbacks.ModelCheckpoint(monitor="loss", save_last=True)
    options = {"callbacks": [best, callbacks.LearningRateMonitor()], "gradient_clip_val": 0.5}
    trainer(2, logger=loggers.CSVLogger("."), **options).fit(kind(), loader(), loader())
    run = trainer(3, accumulate_grad_batches=2)
    run.fit(kind(), loader(), loader(), ckpt_path=best.last_model_path)
    results = dict(run.callback_metrics)
    predictions = run.predict(kind.load_from_checkpoint(best.best_model_path), loader())
    return results | {"predictions": torch.cat(predictions)}


def with_callback(name, *arguments, **options):
    from lightning.pytorch import callbacks

    model, callback = classifier()(), getattr(callbacks, name)(*arguments, **options)
    trainer(4, callbacks=[callback], enable_checkpointing=False).fit(model, loader(), loader())
    return model.state_dict()


def rate_finder():
    from lightning.pytorch.tuner import Tuner

    found = Tuner(trainer(9)).lr_find(classifier()(), loader(), num_training=20, attr_name="rate")
    return found.results


def profiled():
    model, run = classifier()(), trainer(2, profiler="pytorch")
    run.fit(model, loader(), loader())
    return model.state_dict() | {"reported": "training_step" in run.profiler.summary()}


def fabric():
    import lightning

    run, model = lightning.Fabric(accelerator="cpu", precision="64-true"), classifier()().net
    model, optimizer = run.setup(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    for x, y in run.setup_dataloaders(loader()):
        optimizer.zero_grad()
        run.backward(nn.functional.cross_entropy(model(x), y))
        run.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
    run.save("state.ckpt", {"model": model, "optimizer": optimizer})
    run.load("state.ckpt", {"model": (fresh := classifier()().net.double())})
    return fresh.state_dict()


def accumulated(field, names, batch, **options):
    """Each metric's value on its last batch, and over all three."""
    module, results = importlib.import_module(f"torchmetrics.{field}"), {}
    for name in names.split():
        metric = getattr(module, name)(**options)
        for seed in range(3):
            results[f"{name} of a batch"] = metric(*batch(seed))
        results[name] = metric.compute()
    return results


def classes(seed):
    return normal(20, 3, seed=seed).softmax(1), tokens(20) % 3


def numbers(seed):
    return normal(30, seed=seed), normal(30, seed=seed) + normal(30, seed=9)


def pictures(seed):
    return tuple(normal(2, 3, 48, 48, seed=seed).add(normal(48) * k).sigmoid() for k in (0, 1))


QUICK = {
    "resumed": resumed,
    "classification": partial(
        accumulated, "classification",
        "MulticlassAUROC MulticlassAveragePrecision MulticlassCalibrationError MulticlassCohenKappa"
        " MulticlassConfusionMatrix MulticlassF1Score MulticlassMatthewsCorrCoef",
        classes, num_classes=3,
    ),
}  # fmt: skip
SLOW = {
    "weight-averaging": partial(with_callback, "StochasticWeightAveraging", 0.01, 2),
    "moving-average": partial(with_callback, "EMAWeightAveraging", decay=0.5),
    "pruning": partial(with_callback, "ModelPruning", "l1_unstructured", amount=0.2),
    "rate-finder": rate_finder,
    "profiler": profiled,
    "fabric": fabric,
    "regression": partial(
        accumulated, "regression",
        "ConcordanceCorrCoef ExplainedVariance KendallRankCorrCoef LogCoshError PearsonCorrCoef"
        " R2Score SpearmanCorrCoef",
        numbers,
    ),
    "pictures": partial(
        accumulated, "image",
        "SpectralAngleMapper StructuralSimilarityIndexMeasure UniversalImageQualityIndex"
        " VisualInformationFidelity",
        pictures,
    ),
    "sound": partial(
        accumulated, "audio", "ScaleInvariantSignalNoiseRatio SignalNoiseRatio", numbers
    ),
    "clusters": partial(
        accumulated, "clustering", "AdjustedMutualInfoScore AdjustedRandScore VMeasureScore",
        lambda seed: (classes(seed)[0].argmax(1), classes(seed)[1]),
    ),
}  # fmt: skip
