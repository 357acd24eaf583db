"""torchaudio, SpeechBrain, Whisper and Julius."""

import torch

from ._inputs import filled, normal, tokens, with_gradients


def sound(*shape):
    return (torch.arange(shape[-1]) * 0.2).sin() / 3 + normal(*shape) / 10


def torchaudio_features():
    import torchaudio.functional as F
    import torchaudio.transforms as T
    from torchaudio.compliance import kaldi

    wave = sound(2, 2000)
    spectrum = T.Spectrogram(128, power=None)(wave)
    return {
        "spectrum": torch.view_as_real(spectrum),
        "inverse": T.InverseSpectrogram(128)(spectrum),
        "mel": T.AmplitudeToDB()(T.MelSpectrogram(n_fft=256, n_mels=20)(wave)),
        "mfcc": T.MFCC(n_mfcc=8, melkwargs={"n_fft": 256, "n_mels": 20})(wave),
        "masked": T.TimeMasking(10)(spectrum.abs()),
        "resampled": T.Resample(16000, 12000)(wave),
        "griffin_lim": T.GriffinLim(128, n_iter=2)(spectrum.abs() ** 2),
        "mu_law": F.mu_law_encoding(wave, 16),
        "kaldi": kaldi.fbank(wave[:1]),
        "convolved": F.fftconvolve(wave, normal(2, 9)),
    }


def torchaudio_filters():
    import torchaudio.functional as F

    wave = sound(2, 300).requires_grad_()
    poles = torch.tensor([1.0, -0.5, 0.2], requires_grad=True)
    filtered = F.lfilter(wave, poles, torch.tensor([0.4, 0.2, 0.1]))
    filtered.square().sum().backward()
    return {
        "filtered": filtered,
        "wave": wave.grad,
        "poles": poles.grad,
        "lowpass": F.lowpass_biquad(wave, 16000, 2000),
        "overdrive": F.overdrive(wave.detach()),
    }


def torchaudio_conformer():
    from torchaudio.models import Conformer

    model = filled(Conformer(16, 2, 32, 1, 5))
    return with_gradients(model, model(normal(2, 10, 16), torch.tensor([10, 7]))[0])


def speechbrain_brain():
    import speechbrain as sb
    from speechbrain.lobes.features import Fbank
    from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

    class Regression(sb.Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch["input"])

        def compute_objectives(self, predictions, batch, stage):
            return torch.nn.functional.l1_loss(predictions, batch["target"])

    model = torch.nn.Linear(10, 10)
    brain = Regression(
        {"model": model}, lambda x: torch.optim.SGD(x, 0.1), run_opts={"device": "cpu"}
    )
    brain.fit(range(3), [{"input": normal(10, 10), "target": normal(10, 10, seed=1)}])
    features = Fbank(n_mels=12)(sound(2, 3200))
    speakers = ECAPA_TDNN(12, channels=[16] * 4 + [48], attention_channels=8, lin_neurons=8)
    voices = filled(speakers)(features / 20)
    return {"weight": model.weight, "features": features, "voices": voices}


def speechbrain_resumes_a_loader():
    from speechbrain.dataio.dataloader import SaveableDataLoader

    first, second = (SaveableDataLoader(torch.arange(12), batch_size=2) for _ in range(2))
    batches = iter(first)
    seen = [next(batches), next(batches)]
    first._speechbrain_save("position")
    second._speechbrain_load("position", end_of_epoch=False)
    return {"seen": torch.stack(seen), "rest": torch.stack(list(second))}


def whisper_decoding():
    import whisper

    model = whisper.Whisper(whisper.ModelDimensions(80, 20, 16, 2, 1, 51865, 16, 16, 2, 2))
    mel = whisper.log_mel_spectrogram(sound(6400))
    results = with_gradients(filled(model), model(mel[None], tokens(1, 5))[..., :99])
    options = whisper.DecodingOptions(language="en", fp16=False, sample_len=5, beam_size=2)
    decoded = whisper.decode(model, mel, options)
    return results | {"mel": mel, "tokens": decoded.tokens, "score": decoded.avg_logprob}


def julius_filters():
    import julius

    wave = sound(2, 1024)
    return {
        "resampled": julius.resample_frac(wave, 100, 70),
        "lowpass": julius.lowpass_filter(wave, 0.1),
        "bands": julius.split_bands(wave, 16000, n_bands=3),
        "convolved": julius.fft_conv1d(wave[None], normal(3, 2, 64), stride=2),
    }


SLOW = {
    "torchaudio": torchaudio_features,
    "torchaudio_filters": torchaudio_filters,
    "torchaudio_conformer": torchaudio_conformer,
    "speechbrain": speechbrain_brain,
    "speechbrain_loader": speechbrain_resumes_a_loader,
    "whisper": whisper_decoding,
    "julius": julius_filters,
}
