"""Several devices, and several processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import toys

from snn_trainer import InputError, parallel
from snn_trainer.cli import main

pytestmark = pytest.mark.once

EPOCHS = 150


@pytest.fixture(scope="module")
def two_devices():
    script = Path(__file__).with_name("devices_worker.py")
    return json.loads(subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("case", ["native", "loop", "own"])
def test_two_devices_give_one_devices_losses(two_devices, case):
    one, two = two_devices[case]
    np.testing.assert_allclose(two["losses"], one["losses"], rtol=1e-5, atol=1e-5)
    assert two["compiles"] <= 3


def test_each_devices_kernel_gets_only_its_share(two_devices):
    shares = two_devices["shares"]  # The lengths that each forward and each backward call received.
    assert [len(share) for share in shares] == [3] * 4
    assert sorted(np.ravel(shares)) == sorted(2 * toys.trials(6).lengths.tolist())


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_joined_processes_make_the_same_choice_whatever_each_has_timed(tmp_path):
    script = (
        "import sys, snn_trainer as st; rank = int(sys.argv[2]); st.parallel.join(sys.argv[1], 2, rank)\n"
        "from snn_trainer.backends import timings; print(timings.measured('a race', lambda: rank + 0.5))"
    )
    address = free_address()
    pair = [
        subprocess.Popen(
            [sys.executable, "-c", script, address, rank],
            env=os.environ | {"BRAINEVENT_CACHE_DIR": str(tmp_path / rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    assert {process.communicate(timeout=120)[0].split()[-1] for process in pair} in ({"0.5"}, {"1.5"})


def start_pair(words, slurm=False):
    address = free_address()

    def start(rank):
        job = {
            "JOB_ID": 1,
            "STEP_NODELIST": "localhost",
            "NTASKS": 2,
            "PROCID": rank,
            "LOCALID": rank,
            "STEP_NUM_NODES": 1,
        }
        environment = {f"SLURM_{name}": str(value) for name, value in job.items()} if slurm else {}
        flags = ["--slurm"] if slurm else ["--processes", "2", "--rank", str(rank)]
        command = [sys.executable, "-m", "snn_trainer", *words, "--coordinator", address, *flags]
        return subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True)

    return [start(0), start(1)]


def wait_for_epochs(run, epochs, processes):
    while not ((run / "history.npz").exists() and len(np.load(run / "history.npz")["train_loss"]) >= epochs):
        assert all(process.poll() is None for process in processes), [p.communicate()[1] for p in processes]
        time.sleep(0.005)


def test_two_processes_stop_together_survive_a_death_and_resume_on_one_device(tmp_path):
    toys.trials(23, classes=2).save(tmp_path / "x.npz")
    words = ["train", str(tmp_path / "x.npz"), "--hidden", "8", "--batch-size", "9", "--dropout", "0.2", "--quiet"]
    words += ["--epochs", str(EPOCHS), "--lr", "0.001", "--resume", "--out"]
    run, started = tmp_path / "pair", []
    try:
        started += (pair := start_pair([*words, str(run)]))
        wait_for_epochs(run, 3, pair)
        pair[1].send_signal(signal.SIGTERM)
        assert [process.wait(60) for process in pair] == [143, 143]
        done = len(np.load(run / "history.npz")["train_loss"])

        started += (pair := start_pair([*words, str(run)], slurm=True))
        wait_for_epochs(run, done + 3, pair)
        pair[1].kill()
        errors = pair[0].communicate(timeout=60)[1]
        assert pair[0].returncode != 0 and "has probably died" in errors
    finally:
        for process in started:
            process.kill()
            process.communicate()

    together = np.load(run / "history.npz")["batch_loss"]
    assert len(together) < 3 * EPOCHS
    assert main([*words, str(run)]) == 0 and main([*words, str(tmp_path / "alone")]) == 0
    resumed, alone = (np.load(folder / "history.npz")["batch_loss"] for folder in (run, tmp_path / "alone"))
    assert np.array_equal(resumed[: len(together)], together) and len(resumed) == len(alone)
    np.testing.assert_allclose(resumed[: len(together) + 9], alone[: len(together) + 9], atol=1e-5)


def test_slurm_outside_a_job_step_is_explained(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    monkeypatch.delenv("SLURM_STEP_NODELIST", raising=False)
    with pytest.raises(InputError, match="Start it with srun"):
        parallel.join()


def test_a_slurm_task_takes_all_of_its_share_of_the_gpus():
    node = {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_STEP_NUM_NODES": "2", "SLURM_LOCALID": "0"}
    assert parallel._share_of_gpus(node | {"SLURM_NTASKS": "2"}) == [0, 1, 2, 3]
    assert parallel._share_of_gpus(node | {"SLURM_NTASKS": "4", "SLURM_LOCALID": "1"}) == [2, 3]
    with pytest.raises(InputError, match="--gpus-per-task"):
        parallel._share_of_gpus(node | {"SLURM_NTASKS": "6"})
    assert parallel._share_of_gpus(node | {"SLURM_NTASKS": "6", "SLURM_GPUS_PER_TASK": "4"}) == [0, 1, 2, 3]
    one = node | {"CUDA_VISIBLE_DEVICES": "0", "SLURM_NTASKS": "4"}
    assert parallel._share_of_gpus(one | {"SLURM_GPUS_ON_NODE": "2"}) == [0]
    with pytest.raises(InputError, match="sees 1 GPU, which its node's tasks cannot share"):
        parallel._share_of_gpus(one | {"SLURM_GPUS_ON_NODE": "1"})
