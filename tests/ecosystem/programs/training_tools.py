"""skorch, Ignite, Opacus, Captum, torchinfo and pytorch-optimizer."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ._inputs import filled, normal


def classifier():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    return filled(nn.Sequential(*layers)).train()


def examples():
    return normal(30, 1, 6, 6), torch.arange(30) % 3


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters())


def skorch_classifier():
    import pickle

    from skorch import NeuralNetClassifier

    x, y = (part.numpy() for part in examples())
    net = NeuralNetClassifier(
        classifier(), criterion=nn.CrossEntropyLoss, max_epochs=3, iterator_train__shuffle=True
    )
    net = pickle.loads(pickle.dumps(net.fit(x, y)))
    return {"losses": net.history[:, "valid_loss"], "probabilities": net.predict_proba(x)}


def ignite_engines():
    from ignite import engine, handlers, metrics

    model, loss = classifier(), nn.CrossEntropyLoss()
    loader = DataLoader(TensorDataset(*examples()), 10, shuffle=True)
    optimizer = torch.optim.RMSprop(model.parameters(), 0.005)
    trainer = engine.create_supervised_trainer(model, optimizer, loss)
    saver = handlers.Checkpoint({"model": model, "optimizer": optimizer}, "saved")
    trainer.add_event_handler(engine.Events.EPOCH_COMPLETED, saver)
    trainer.run(loader, max_epochs=2)
    handlers.Checkpoint.load_objects({"model": (again := classifier())}, saver.last_checkpoint)
    scores = {"loss": metrics.Loss(loss), "confusion": metrics.ConfusionMatrix(3)}
    return engine.create_supervised_evaluator(again, scores).run(loader).metrics


def opacus_training():
    from opacus import PrivacyEngine

    results = {}
    for mode in "hooks", "functorch":
        model, privacy = classifier(), PrivacyEngine(accountant="rdp")
        model, optimizer, loader = privacy.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(TensorDataset(*examples()), 10),
            noise_multiplier=1.1,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        results[mode] = weights(model)
    return results | {"epsilon": privacy.get_epsilon(1e-5)}


def captum_attributions():
    from captum import attr

    model, x = classifier().eval(), normal(2, 1, 6, 6).requires_grad_()
    plain = "IntegratedGradients", "DeepLift", "GuidedBackprop", "Saliency", "FeatureAblation"
    layered = "LayerConductance", "LayerGradCam", "LayerIntegratedGradients"
    results = {name: getattr(attr, name)(model).attribute(x, target=1) for name in plain}
    for name in layered:
        results[name] = getattr(attr, name)(model, model[0]).attribute(x, target=1)
    results["Occlusion"] = attr.Occlusion(model).attribute(x, (1, 3, 3), target=1)
    return results | {"LRP": attr.LRP(nn.Sequential(model[4])).attribute(normal(2, 16), target=1)}


def torchinfo_summary():
    from torchinfo import summary

    columns = "input_size", "output_size", "num_params", "kernel_size", "mult_adds"
    return {
        "convolutions": str(summary(classifier(), (99, 1, 6, 6), col_names=columns, verbose=0)),
        "recurrence": str(summary(nn.LSTM(4, 5, 2), (3, 2, 4), verbose=2)),
    }


def other_optimizers():
    from pytorch_optimizer import load_optimizer

    results, (x, y) = {}, examples()
    for name in "adamp", "adabelief", "lamb", "madgrad", "novograd", "ranger", "prodigy", "sm3":
        model = classifier()
        optimizer = load_optimizer(name)(model.parameters(), lr=0.01)
        for _ in range(6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        results[name] = weights(model)
    return results


SLOW = {
    "skorch": skorch_classifier,
    "ignite": ignite_engines,
    "opacus": opacus_training,
    "captum": captum_attributions,
    "torchinfo": torchinfo_summary,
    "pytorch_optimizer": other_optimizers,
}
