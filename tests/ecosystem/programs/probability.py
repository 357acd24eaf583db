"""Pyro, GPyTorch, BoTorch and Zuko."""

import torch

from ._inputs import normal, with_gradients


def regression(x, y):
    import pyro
    import pyro.distributions as dist

    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x @ weights, noise), obs=y)


def pyro_variational():
    import pyro
    from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide

    pyro.clear_param_store()
    x, y = normal(10, 2), normal(10, seed=1)
    guide = autoguide.AutoMultivariateNormal(regression)
    svi = SVI(regression, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(x, y) for _ in range(10)]
    return Predictive(regression, guide=guide, num_samples=3)(x, None) | {"losses": losses}


def pyro_enumeration():
    import pyro
    import pyro.distributions as dist
    from pyro.infer import SVI, TraceEnum_ELBO, autoguide, config_enumerate

    @config_enumerate
    def mixture(data):
        weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
        with pyro.plate("components", 2):
            means = pyro.sample("means", dist.Normal(0.0, 3.0))
        with pyro.plate("data", len(data)):
            chosen = pyro.sample("chosen", dist.Categorical(weights))
            pyro.sample("seen", dist.Normal(means[chosen], 1.0), obs=data)

    pyro.clear_param_store()
    guide = autoguide.AutoDelta(pyro.poutine.block(mixture, hide=["chosen"]))
    svi = SVI(mixture, guide, pyro.optim.ClippedAdam({"lr": 0.1}), TraceEnum_ELBO(1, 1))
    return {"losses": [svi.step(normal(8) * 3) for _ in range(5)]} | guide.median()


def pyro_nuts():
    from pyro.infer import MCMC, NUTS

    kernel = NUTS(regression, step_size=0.1, adapt_step_size=False, max_tree_depth=3)
    chain = MCMC(kernel, num_samples=5, warmup_steps=2, disable_progbar=True)
    chain.run(normal(10, 2), normal(10, seed=1))
    return chain.get_samples()


def gpytorch_regression():
    import gpytorch

    class Exact(gpytorch.models.ExactGP):
        def __init__(self, *args):
            super().__init__(*args)
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    x = torch.linspace(0, 1, 20)
    y = (6 * x).sin() + normal(20) / 5
    model = Exact(x, y, likelihood := gpytorch.likelihoods.GaussianLikelihood())
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.1), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(-evidence(model(x), y))
        losses[-1].backward()
        optimizer.step()
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        predicted = likelihood(model.eval()(torch.linspace(0, 1, 7)))
        results = {"mean": predicted.mean, "upper": predicted.confidence_region()[1]}
    return results | {"losses": torch.stack(losses), "draws": predicted.sample(torch.Size([2]))}


def botorch_step():
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from botorch.sampling import SobolQMCNormalSampler
    from gpytorch.mlls import ExactMarginalLogLikelihood

    x = torch.rand(10, 2, dtype=torch.float64)
    y = 1 - (x - 0.5).norm(dim=-1, keepdim=True)
    model = SingleTaskGP(x, y)
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    gain = qLogExpectedImprovement(model, y.max(), SobolQMCNormalSampler(torch.Size([16])))
    bounds = torch.tensor([[0.0, 0], [1, 1]], dtype=torch.float64)
    candidate, value = optimize_acqf(gain, bounds, q=1, num_restarts=2, raw_samples=16)
    return {"scales": model.covar_module.lengthscale, "candidate": candidate, "value": value}


def zuko_flows():
    import zuko

    results = {}
    for kind in zuko.flows.NSF, zuko.flows.MAF, zuko.flows.NICE:
        flow = kind(3, 2, transforms=2, hidden_features=[16])
        found = with_gradients(flow, flow(normal(5, 2)).log_prob(normal(5, 3, seed=1)))
        found["draws"] = flow(normal(2)).sample((4,))
        results |= {f"{kind.__name__} {key}": x for key, x in found.items()}
    return results


SLOW = {
    "pyro": pyro_variational,
    "pyro_enumeration": pyro_enumeration,
    "pyro_nuts": pyro_nuts,
    "gpytorch": gpytorch_regression,
    "botorch": botorch_step,
    "zuko": zuko_flows,
}
