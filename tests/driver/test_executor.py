"""Chains sent to an executor are the chains of a local run."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from distributed import Client, LocalCluster

from pyro_samplers import Langevin, MetropolisHastings, ModelError
from pyro_samplers.driver import chunks
from tests.driver.splitting import assert_same_run, seeded
from tests.running import Y, each_backend, each_kernel, mean_and_rate, normal_mean

SHIFT = {"by": 0.0}


def with_a_param():
    pyro.sample("x", dist.Normal(pyro.param("centre") + SHIFT["by"], 1.0))


@each_kernel
def test_threads(kernel_class):
    with ThreadPoolExecutor(3) as pool:
        mcmc = seeded(kernel_class(mean_and_rate), Y, draws=100, num_chains=3, executor=pool)
        mcmc.extend(50)
    assert_same_run(mcmc, seeded(kernel_class(mean_and_rate), Y, draws=150, num_chains=3))


@each_backend
def test_checkpoint_moves_between_an_executor_and_here(backend, tmp_path):
    kernel, steps = MetropolisHastings(mean_and_rate, backend=backend, thinning=1), []
    options = {"warmup": 0, "save_params": ["rate"]}
    stored = options | {"checkpoint": tmp_path / "run.pt"}
    with ThreadPoolExecutor(2) as pool:
        seeded(kernel, Y, draws=5, executor=pool, hook_fn=lambda *c: steps.append(c[3]), **stored)
    assert steps == 2 * list(range(5))
    assert_same_run(seeded(kernel, Y, draws=10, **stored), seeded(kernel, Y, draws=10, **options))


def test_processes_get_the_params_and_dtype_and_notice_other_globals(monkeypatch):
    torch.set_default_dtype(torch.float64)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for centre in 1.0, 50.0:
            pyro.get_param_store()["centre"] = torch.tensor(centre)
            remote = seeded(Langevin(with_a_param), draws=50, executor=pool)
            assert_same_run(remote, seeded(Langevin(with_a_param), draws=50))
        monkeypatch.setitem(SHIFT, "by", 1.0)
        with pytest.raises(ModelError, match="not the same on the worker"):
            seeded(Langevin(with_a_param), draws=50, executor=pool)


def test_dask_cluster_that_loses_a_worker(tmp_path):
    grave = tmp_path / "killed"

    def die_after_the_next_draws():
        draw = chunks.sample

        def draw_and_die(*args):
            draw(*args)
            grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)

        chunks.sample = draw_and_die

    kernel = Langevin(lambda y: normal_mean(y))
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    any_port = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}  # for its health page
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=any_port, **loopback
        ) as cluster,
        Client(cluster) as client,
    ):
        client.run(die_after_the_next_draws, workers=[min(client.nthreads())])
        remote = seeded(kernel, Y, draws=200, num_chains=4, executor=client.get_executor())
    assert grave.exists()
    assert_same_run(remote, seeded(kernel, Y, draws=200, num_chains=4))
