"""The training of digits.py, which you can kill at any moment and run again.

Usage: python train_digits.py FOLDER
"""

import sys

from digits import EPOCHS, build, evaluate, train_on

import ckptio

SAVE_EVERY = 14  # An epoch has 15 steps, so the saves fall in mid-epoch.


def main(folder):
    loader, model, optimizer = build()
    loader = ckptio.ResumableLoader(loader)
    state = {"model": model, "optimizer": optimizer, "loader": loader}
    with ckptio.CheckpointManager(folder, save_every=SAVE_EVERY) as manager:
        step = manager.restore(state) or 0
        print(f"starting at batch {loader.position + 1} of epoch {loader.epoch + 1}")
        for epoch in range(loader.epoch, EPOCHS):
            for batch in loader:
                train_on(batch, model, optimizer)
                step += 1
                if manager.should_save(step):
                    manager.save(step, state)
            print(f"epoch {epoch + 1} done")
        manager.save(step, state)
    evaluate(model)


if __name__ == "__main__":
    main(sys.argv[1])
