"""kornia, MONAI and pytorch-metric-learning."""

import torch

from ._inputs import filled, normal, with_gradients


def kornia_geometry_and_filters():
    import kornia as K

    images = normal(2, 3, 24, 24).sigmoid()
    angles = torch.tensor([20.0, -35.0], requires_grad=True)
    turned = K.geometry.rotate(images, angles)
    loss = K.losses.ssim_loss(turned, images, 5)
    loss.backward()
    corners = torch.tensor([[[0.0, 0], [23, 0], [23, 23], [0, 23]]]).expand(2, 4, 2)
    homography = K.geometry.get_perspective_transform(corners, corners + normal(2, 4, 2))
    gray = K.color.rgb_to_grayscale(images)
    return {
        "turned": turned,
        "loss": loss,
        "slopes": angles.grad,
        "warped": K.geometry.warp_perspective(images, homography, (16, 16)),
        "lab": K.color.rgb_to_lab(images),
        "hsv": K.color.rgb_to_hsv(images),
        "blurred": K.filters.gaussian_blur2d(images, (5, 5), (1.5, 1.5)),
        "median": K.filters.median_blur(images, (3, 3)),
        "edges": K.filters.canny(images)[0],
        "opened": K.morphology.opening(images, torch.ones(3, 3)),
        "equalized": K.enhance.equalize_clahe(gray, grid_size=(2, 2)),
        "harris": K.feature.harris_response(gray),
    }


def kornia_augmentation():
    import kornia.augmentation as A

    pipeline = A.AugmentationSequential(
        A.ColorJiggle(0.1, 0.1, 0.1, 0.1, p=1.0),
        A.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), p=1.0),
        A.RandomHorizontalFlip(),
        A.RandomPerspective(0.3, p=1.0),
        data_keys=["input", "keypoints"],
    )
    images, points = pipeline(normal(4, 3, 16, 16).sigmoid(), normal(4, 5, 2) + 8)
    return {"images": images, "points": points, "undone": pipeline.inverse(images, points)[1]}


def monai_segmentation():
    from monai import data, inferers, losses, metrics, networks, transforms, utils

    utils.set_determinism(0)
    keys = "image", "label"
    volumes = [normal(1, 12, 12, 12, seed=seed) for seed in range(4)]
    samples = [
        {"image": data.MetaTensor(x), "label": data.MetaTensor((x > 0).float())} for x in volumes
    ]
    prepare = transforms.Compose(
        [
            transforms.ScaleIntensityd("image"),
            transforms.Spacingd(keys, (0.8, 0.8, 0.8), mode=("bilinear", "nearest")),
            transforms.RandCropByPosNegLabeld(keys, "label", (8, 8, 8), num_samples=2),
            transforms.RandRotate90d(keys, prob=0.5),
        ]
    )
    model = networks.nets.UNet(3, 1, 1, (4, 8), (2,), num_res_units=1)
    optimizer, history = torch.optim.SGD(model.parameters(), 0.1), []
    for batch in data.DataLoader(data.Dataset(samples, prepare), batch_size=2):
        optimizer.zero_grad()
        history.append(losses.DiceCELoss(sigmoid=True)(model(batch["image"]), batch["label"]))
        history[-1].backward()
        optimizer.step()
    with torch.no_grad():
        whole = inferers.sliding_window_inference(volumes[0][None], (8, 8, 8), 2, model.eval())
    utils.set_determinism(None)
    return {
        "losses": torch.stack(history),
        "affines": batch["image"].affine,
        "second": data.decollate_batch(batch)[1]["image"].affine,
        "whole": whole,
        "dice": metrics.DiceMetric()(volumes[1][None] > 0, volumes[0][None] > 0),
    }


def metric_learning():
    from pytorch_metric_learning import losses, miners

    labels, results = torch.arange(16) % 4, {}
    for loss in (
        losses.TripletMarginLoss(),
        losses.NTXentLoss(),
        losses.CircleLoss(),
        losses.ArcFaceLoss(4, 8),
        losses.ProxyAnchorLoss(4, 8),
    ):
        model = filled(torch.nn.Linear(6, 8))
        embeddings = model(normal(16, 6))
        value = loss(embeddings, labels, miners.MultiSimilarityMiner()(embeddings, labels))
        found = with_gradients(model, value[None])
        results |= {f"{type(loss).__name__} {key}": x for key, x in found.items()}
    return results


SLOW = {
    "kornia": kornia_geometry_and_filters,
    "kornia_augmentation": kornia_augmentation,
    "monai": monai_segmentation,
    "pytorch_metric_learning": metric_learning,
}
