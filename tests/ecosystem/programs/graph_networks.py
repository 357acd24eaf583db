"""PyTorch Geometric: models, batches of graphs, pooling and sparse adjacency."""

from functools import partial

import torch

from ._inputs import filled, normal, tokens, with_gradients


def edges():
    from torch_geometric import utils

    return utils.to_undirected(tokens(2, 30) % 12)


def karate_club():
    """The library's first tutorial."""
    from torch_geometric import datasets, nn

    graph, model, losses = datasets.KarateClub()[0], nn.GCN(34, 16, 2, 4, dropout=0.5), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(10):
        logits = model(graph.x, graph.edge_index)[graph.train_mask]
        losses.append(torch.nn.functional.cross_entropy(logits, graph.y[graph.train_mask]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return {"losses": torch.stack(losses)}


def layer(name, **options):
    from torch_geometric import nn

    model = filled(getattr(nn, name)(5, 4, **options))
    return with_gradients(model, model(normal(12, 5), edges()))


def batches():
    from torch_geometric import data, loader, nn, utils

    graphs = [data.Data(normal(12, 5, seed=seed), edges()) for seed in range(4)]
    torch.save(graphs, "graphs.pt")
    batch = next(iter(loader.DataLoader(torch.load("graphs.pt", weights_only=False), 3, True)))
    kept, links, _, owners, *_ = filled(nn.TopKPooling(5))(
        batch.x, batch.edge_index, batch=batch.batch
    )
    names = "max", "mean", "median", "std", "softmax", "mul"
    return {
        "links": links,
        "pooled": nn.aggr.MultiAggregation(list(names))(kept, owners),
        "dense": utils.to_dense_adj(links, owners),
    }


def heterogeneous():
    from torch_geometric import nn

    kinds = ("a", "to", "b"), ("b", "to", "a")
    model = filled(nn.HGTConv(5, 4, (["a", "b"], list(kinds)), heads=2))
    nodes = {"a": normal(12, 5), "b": normal(12, 5, seed=1)}
    return with_gradients(model, torch.cat([*model(nodes, dict.fromkeys(kinds, edges())).values()]))


def sparse_adjacency(layout):
    from torch_geometric import nn, utils

    adjacency = getattr(utils, f"to_torch_{layout}_tensor")(edges(), size=(12, 12))
    models = filled(torch.nn.ModuleList([nn.GCNConv(5, 4), nn.SAGEConv(5, 4)]))
    return with_gradients(models, torch.cat([x(normal(12, 5), adjacency) for x in models]))


SLOW = {
    "karate-club": karate_club,
    "attention": partial(layer, "GATv2Conv", heads=2),
    "transformer": partial(layer, "TransformerConv", heads=2, beta=True),
    "chebyshev": partial(layer, "ChebConv", K=3),
    "isomorphism": partial(layer, "GIN", num_layers=2, jk="lstm"),
    "batches": batches,
    "heterogeneous": heterogeneous,
    **{f"sparse-{layout}": partial(sparse_adjacency, layout) for layout in ("coo", "csr")},
}
