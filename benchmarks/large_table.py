"""Train a table under Adagrad, and print a digest of its snapshot with the time and the memory.

Each batch has new ids, until all have come, and as many earlier ones that follow Zipf's law.
"""

import argparse
import hashlib
import json
import resource
import time
from pathlib import Path

import numpy as np

import rillflow as flow
from rillflow import one_embedding

WIDTH, STORAGE_DIM, NEW_IDS = 64, 128, 16384
SCATTER = np.int64(0x2545F4914F6CDD1D)  # Odd, so it maps distinct numbers to distinct ids.


def train(folder, rows, cache_mb):
    if cache_mb:
        store = one_embedding.make_cached_ssd_store_options(cache_mb, folder, size_factor=2)
    else:
        store = one_embedding.make_device_mem_store_options(folder, rows, size_factor=2)
    layer = one_embedding.MultiTableEmbedding("large", WIDTH, flow.float32, flow.int64, None, store)
    optimizer, rng = flow.optim.Adagrad(layer.parameters(), 0.01), np.random.default_rng(0)
    for start in range(0, rows, NEW_IDS):
        earlier = (rng.zipf(1.05, NEW_IDS) - 1) % (start + NEW_IDS)
        ids = flow.tensor(np.stack([np.arange(start, start + NEW_IDS), earlier]) * SCATTER)
        optimizer.zero_grad()
        new, old = layer(ids)
        ((new * old).sum(1) - 1).square().sum().backward()
        optimizer.step()
    layer.save_snapshot("trained")
    layer.close()


def digest(folder):
    """The count of rows, and a sum of their hashes, on which their order has no effect."""
    arguments = [folder / "0-1"], "trained", flow.int64, flow.float32, STORAGE_DIM
    count = total = 0
    with one_embedding.make_persistent_table_reader(*arguments) as reader:
        for keys, rows in reader:
            count += len(keys)
            for row in np.hstack([keys[:, None].view(np.float32), rows]):
                total += int.from_bytes(hashlib.sha256(row).digest())
    return count, f"{total % 2**256:064x}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("bytes", type=int, help="the size of the table")
    parser.add_argument("--cap", type=int, help="the most bytes of memory; half are the cache's")
    given = parser.parse_args()
    if given.cap:
        resource.setrlimit(resource.RLIMIT_DATA, (given.cap, given.cap))
    start = time.perf_counter()
    train(given.folder, given.bytes // (4 * STORAGE_DIM), given.cap and given.cap / 2**21)
    seconds, (rows, total) = time.perf_counter() - start, digest(given.folder)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    files = sum(x.stat().st_size for x in given.folder.rglob("*") if x.is_file())
    facts = {"seconds": seconds, "peak_bytes": peak, "file_bytes": files}
    print(json.dumps(facts | {"rows": rows, "digest": total}))


if __name__ == "__main__":
    main()
