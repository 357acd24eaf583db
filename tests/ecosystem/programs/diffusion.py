"""diffusers: training, schedulers, pipelines and adapters."""

from functools import partial

import torch

from ._inputs import filled, normal, with_gradients

BLOCKS = {"layers_per_block": 1, "block_out_channels": (16, 32), "norm_num_groups": 4}


def unet():
    import diffusers

    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    return filled(diffusers.UNet2DModel(8, down_block_types=down, up_block_types=up, **BLOCKS))


def training():
    """Trains a denoiser, and samples from the saved pipeline."""
    import diffusers
    from diffusers.training_utils import EMAModel

    model, scheduler, losses = unet(), diffusers.DDPMScheduler(100), []
    optimizer, average = torch.optim.SGD(model.parameters(), 0.01), EMAModel(model.parameters())
    for _ in range(3):
        noise, times = torch.randn(2, 3, 8, 8), torch.randint(100, (2,))
        guess = model(scheduler.add_noise(normal(2, 3, 8, 8), noise, times), times).sample
        losses.append(torch.nn.functional.mse_loss(guess, noise))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
        average.step(model.parameters())
    average.copy_to(model.parameters())
    diffusers.DDPMPipeline(model, scheduler).save_pretrained("pipeline")
    pipeline = diffusers.DDPMPipeline.from_pretrained("pipeline")
    pictures = pipeline(num_inference_steps=3, generator=torch.manual_seed(1), output_type="np")
    return {"losses": torch.stack(losses), "pictures": pictures.images}


@torch.no_grad()
def schedulers(names):
    import diffusers

    model, results = unet(), {}
    for name in names.split():
        scheduler, x = getattr(diffusers, f"{name}Scheduler")(), normal(1, 3, 8, 8)
        scheduler.set_timesteps(4)
        for time in scheduler.timesteps:
            guess = model(scheduler.scale_model_input(x, time), time).sample
            results[name] = x = scheduler.step(guess, time, x).prev_sample
    return results


def stable_diffusion():
    """With a LoRA adapter, fused into the weights."""
    import diffusers
    import peft

    model = diffusers.UNet2DConditionModel(
        8, cross_attention_dim=16, down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), **BLOCKS,
    )  # fmt: skip
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
    filled(model).fuse_lora()
    decoder = filled(diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipeline = diffusers.StableDiffusionPipeline(
        decoder, None, None, model, scheduler, None, None, None, False
    )
    prompts = {"prompt_embeds": normal(1, 5, 16), "negative_prompt_embeds": -normal(1, 5, 16)}
    pictures = pipeline(
        **prompts, num_inference_steps=2, generator=torch.manual_seed(1), output_type="np"
    )
    return {"pictures": pictures.images}


def flux():
    import diffusers

    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )  # fmt: skip
    inputs = normal(1, 6, 4), normal(1, 5, 8), normal(1, 8), torch.tensor([0.01])
    return with_gradients(model, filled(model)(*inputs, normal(6, 3), normal(5, 3)).sample)


SLOW = {
    "training": training,
    "schedulers": partial(
        schedulers,
        "DDIM DEISMultistep DPMSolverMultistep EulerAncestralDiscrete EulerDiscrete HeunDiscrete"
        " LCM PNDM UniPCMultistep",
    ),
    "stable-diffusion": stable_diffusion,
    "flux": flux,
}
