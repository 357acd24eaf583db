"""`python -m oneflow --doctor`, which OneFlow's programs start to log their installation."""

import argparse

import rillflow
from rillflow import sysconfig


def main() -> None:
    parser = argparse.ArgumentParser("python -m oneflow", description="OneFlow's API, on rillflow.")
    parser.add_argument("--doctor", action="store_true", help="describe the installation")
    if parser.parse_args().doctor:
        print(f"path: {rillflow.__path__}")
        print(f"version: rillflow {rillflow.__version__}")
        print(f"rdma: {sysconfig.with_rdma()}")
        print(f"mlir: {sysconfig.with_mlir()}")
