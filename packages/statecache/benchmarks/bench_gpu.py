"""`store` and `restore` of a model on a GPU, if there is one."""

import torch
from bench_snapshots import measure

from testkit.bench import Report
from testkit.workloads import gpu_weights, holding

if __name__ == "__main__" and torch.cuda.is_available():
    title = "GPT-2 on the GPU, where MONAI and deepcopy keep their copies"
    measure(Report(is_brief=True), title, holding(gpu_weights()), in_memory=True)
