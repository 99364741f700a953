"""What a save costs transformers' Trainer, as it is and prepared. Files go to $TMPDIR."""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers

from ckptio.transformers import prepare_trainer
from testkit.bench import GAP_SECONDS, Report, empty

SAVES, STEPS_PER_SAVE, ROUNDS = 3, 3, 3
CONTENDERS = {
    "stock": lambda trainer: trainer,
    "prepared": prepare_trainer,
    "prepared, background=False": lambda trainer: prepare_trainer(trainer, background=False),
}


class Stopwatch(transformers.TrainerCallback):
    """Times each save, from the end of its step to the beginning of the next."""

    def __init__(self):
        self.pauses, self.start = [], None

    def on_step_end(self, args, state, control, **kwargs):
        if control.should_training_stop:
            control.should_save = False
        elif control.should_save:
            time.sleep(GAP_SECONDS)
            self.start = time.perf_counter()

    def on_step_begin(self, args, state, control, **kwargs):
        if self.start is not None:
            self.pauses.append(time.perf_counter() - self.start)
            self.start = None


def fine_tune(prepare, folder):
    """Return the pauses, and the time of the whole run without the idle gaps."""
    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    rows = torch.randint(50_000, (64, 128), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=SAVES * STEPS_PER_SAVE + STEPS_PER_SAVE,
        save_steps=STEPS_PER_SAVE,
        save_total_limit=2,
        per_device_train_batch_size=1,
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_strategy="no",
        disable_tqdm=True,
    )
    data, stopwatch = [{"input_ids": row, "labels": row} for row in rows], Stopwatch()
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    start = time.perf_counter()
    prepare(trainer).train()
    return stopwatch.pauses, time.perf_counter() - start - SAVES * GAP_SECONDS


def main(folder):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report, shuffler, runs = Report(), random.Random(0), {name: [] for name in CONTENDERS}
    for _ in range(ROUNDS):
        for name in shuffler.sample(list(CONTENDERS), len(CONTENDERS)):
            runs[name].append(fine_tune(CONTENDERS[name], str(folder)))
            empty(folder)

    def medians(figures):
        return {
            name: statistics.median(value for run in each for value in figures(*run))
            for name, each in runs.items()
        }

    first, later = medians(lambda pauses, _: pauses[:1]), medians(lambda pauses, _: pauses[1:])
    report.times("GPT-2 with AdamW: the pause of the first save", first)
    report.times("GPT-2 with AdamW: the pause of a later save", later)
    report.times("the whole run", medians(lambda _, whole: [whole]))
    for name, pauses in ("first", first), ("later", later):
        report.at_most(
            f"{name} pause over the stock one", pauses["prepared"] / pauses["stock"], 1 / 3
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
