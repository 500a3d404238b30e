"""The arguments and the data that both quantizing examples share."""

import argparse
from pydoc_data.topics import topics

from jaxdata import calibration


def sets_from_arguments(
    description: str, model: str
) -> tuple[str, calibration.CalibrationSet, calibration.CalibrationSet]:
    """The model's name, the rows to calibrate on, and rows of other documents to measure on."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=model)
    parser.add_argument("--data", help="By default, the paragraphs of Python's reference.")
    parser.add_argument("--held-out", help="By default, other rows of the data.")
    parser.add_argument("--num-samples", type=int, default=16)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()

    def drawn(data: object, count: int) -> calibration.CalibrationSet:
        return calibration.build(data, options.model, num_samples=count, length=options.length)

    count = options.num_samples
    data = options.data or sorted(set("\n\n".join(topics.values()).split("\n\n")))
    if options.held_out:
        return options.model, drawn(data, count), drawn(options.held_out, count)
    rows = drawn(data, 2 * count + 1)  # A document may run over two rows, so one is left between.
    return options.model, rows[:count], rows[-count:]
