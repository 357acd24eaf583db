"""timm: its families of models, and its optimizers."""

from functools import partial

import torch

from ._inputs import filled, normal, tokens, with_gradients


def timm_model(name, size=64, **options):
    import timm

    model = filled(timm.create_model(name, num_classes=10, **options))
    return with_gradients(model, model(normal(2, 3, size, size)))


def timm_pretrained():
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    with torch.inference_mode():
        return {"logits": model(normal(1, 3, 224, 224))}


def timm_training(optimizer):
    import timm.loss
    import timm.optim
    import timm.utils

    model = filled(timm.create_model("test_resnet", num_classes=10)).train()
    average = timm.utils.ModelEmaV3(model, decay=0.5)
    steps = timm.optim.create_optimizer_v2(model, optimizer, lr=1e-3, weight_decay=0.01)
    criterion, losses = timm.loss.LabelSmoothingCrossEntropy(), []
    for _ in range(3):
        losses.append(criterion(model(normal(4, 3, 64, 64)), tokens(4) % 10))
        steps.zero_grad()
        losses[-1].backward()
        steps.step()
        average.update(model)
    return {"losses": torch.stack(losses), "average": average.module.fc.bias}


QUICK = {
    "timm-vit": partial(timm_model, "test_vit", img_size=64),
    "timm-efficientnet": partial(timm_model, "test_efficientnet"),
}
SLOW = {
    "timm-swin": partial(
        timm_model, "swin_tiny_patch4_window7_224", 112, img_size=112, embed_dim=24
    ),
    "timm-convnext": partial(timm_model, "convnext_atto"),
    "timm-mobilenet": partial(timm_model, "mobilenetv3_small_050"),
    "timm-regnet": partial(timm_model, "regnety_002"),
    "timm-levit": partial(timm_model, "levit_128s", img_size=64),
    "timm-xcit": partial(timm_model, "xcit_nano_12_p16_224", depth=1),
    "timm-nfnet": partial(timm_model, "test_nfnet"),
    **{
        f"timm-{name}": partial(timm_training, name) for name in ("adamw", "lamb", "lion", "nadamw")
    },
}
HUB = {"timm-resnet50": timm_pretrained}
