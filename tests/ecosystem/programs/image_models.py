"""segmentation-models-pytorch and OpenCLIP, which build on timm and torchvision."""

from ._inputs import filled, normal, with_gradients


def segmentation_models():
    import segmentation_models_pytorch as smp

    results, labels = {}, (normal(2, 32, 32, seed=2) > 0).long()
    for name, encoder in ("Unet", "tu-test_resnet"), ("FPN", "tu-test_efficientnet"):
        model = filled(smp.create_model(name, encoder, None, classes=2))
        logits = model(normal(2, 3, 32, 32))
        results[f"{name} dice"] = smp.losses.DiceLoss("multiclass")(logits, labels)
        results[f"{name} focal"] = smp.losses.FocalLoss("multiclass")(logits, labels)
        results |= {f"{name} {key}": x for key, x in with_gradients(model, logits).items()}
    counts = smp.metrics.get_stats(labels.flip(1), labels, "multiclass", num_classes=2)
    return results | {"iou": smp.metrics.iou_score(*counts, reduction="micro")}


def open_clip_contrast():
    import open_clip

    vision = {"layers": 1, "width": 32, "head_width": 16, "patch_size": 8, "image_size": 16}
    model = filled(open_clip.CLIP(16, vision, {"layers": 1, "width": 16, "heads": 2}))
    texts = open_clip.tokenize(["a diagram", "a dog", "a cat"])
    pictures, captions, scale = model(normal(3, 3, 16, 16), texts)
    loss = open_clip.ClipLoss()(pictures, captions, scale)
    return with_gradients(model, loss[None]) | {"pictures": pictures, "captions": captions}


SLOW = {"segmentation_models_pytorch": segmentation_models, "open_clip": open_clip_contrast}
