"""Fine-tune a small GPT-2 with transformers' Trainer. Kill it at any moment, and run it again.

Usage: python finetune_trainer.py FOLDER
"""

import pydoc_data.topics
import random
import sys

import torch
import transformers

import ckptio.transformers
import schedcb.transformers

TEXT = torch.tensor(list("".join(pydoc_data.topics.topics.values()).encode()))


def random_crops(starts):
    """Cut 32 bytes of Python's own documentation near each start."""
    rows = [TEXT[start + random.randrange(32) :][:32] for start in starts]
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


def main(folder):
    transformers.set_seed(0)
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=2,
        learning_rate=3e-3,
        gradient_accumulation_steps=2,
        dataloader_num_workers=2,
        save_steps=7,
        save_total_limit=2,
        logging_steps=20,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=range(0, 32 * 480, 32),
        data_collator=random_crops,
    )
    ckptio.transformers.prepare_trainer(trainer)
    schedcb.transformers.prepare_trainer(trainer, schedcb.OneCycleLR(3e-3))

    trainer.train(resume_from_checkpoint=True)
    trainer.save_model(f"{folder}/final")


if __name__ == "__main__":
    main(sys.argv[1])
