"""The steps of Theorem 2's proof, as networks of MCN blocks with set weights.

Each returns a float32 model from `(batch, inputs)` to `(batch, 1)`. On [-1, 1] its error is at
most its `error_bound`, which allows for rounding. Each further step divides the error by 4.
The bound is for true float32 products: on a GPU, turn TensorFloat-32 off.
"""

from collections.abc import Sequence

import keras
import numpy as np

from mcn_keras.layers.geometry import positive_int
from mcn_keras.theory.circuit import Circuit, plus, stack

STEPS = 8
MAX_FACTORS, MAX_DEGREE, MAX_FREQUENCY = 256, 256, 1024


def square(steps: int = STEPS) -> keras.Model:
    """Builds x^2 from `steps + 1` blocks, with an error of `4 ** -(steps + 1)`.

    Args:
        steps: The number of sawtooths, from 1 to 12. Each further one divides the error by 4.

    Returns:
        A float32 model from `(batch, 1)` to `(batch, 1)`. On [-1, 1], its error is at most its
        `error_bound`.

    Example:

    ```python
    model = mcn.theory.square(steps=4)
    y = model.predict(np.array([[0.3]]), verbose=0)
    assert abs(y.item() - 0.09) <= model.error_bound
    ```
    """
    circuit = Circuit(1, steps)
    return circuit.model(
        circuit.square(circuit.inputs, circuit.inputs[:0])[0], circuit.error, "square"
    )


def product(factors: int = 2, steps: int = STEPS) -> keras.Model:
    """Builds the product of the inputs, to within `factors - 1` times the error of `square`.

    Args:
        factors: The number of inputs, from 2 to 256.
        steps: As for `square`.

    Returns:
        A float32 model from `(batch, factors)` to `(batch, 1)`. On [-1, 1], its error is at most
        its `error_bound`.

    Example:

    ```python
    model = mcn.theory.product(3, steps=4)
    y = model.predict(np.array([[0.5, 0.4, 0.3]]), verbose=0)
    assert abs(y.item() - 0.06) <= model.error_bound
    ```
    """
    if not 2 <= positive_int("factors", factors) <= MAX_FACTORS:
        raise ValueError(f"`factors` must be from 2 to {MAX_FACTORS}. Received: {factors=}")
    circuit = Circuit(factors, steps)
    x = circuit.inputs
    while half := x.shape[0] // 2:
        x = stack(circuit.multiply(x[:half], x[half : 2 * half], x[2 * half :]))
    return circuit.model(x, (factors - 1) * circuit.error, "product")


def polynomial(coefficients: Sequence[float], steps: int = STEPS) -> keras.Model:
    """Builds the polynomial `sum(a[j] * x**j)`.

    It is right to within `sum((j - 1) * abs(a[j]))` times the error of `square`.

    Args:
        coefficients: `a`, with the constant first. The degree is at most 256.
        steps: As for `square`.

    Returns:
        A float32 model from `(batch, 1)` to `(batch, 1)`. On [-1, 1], its error is at most its
        `error_bound`.

    Example:

    ```python
    model = mcn.theory.polynomial([1, -2, 3], steps=4)
    y = model.predict(np.array([[0.3]]), verbose=0)
    assert abs(y.item() - 0.67) <= model.error_bound
    ```
    """
    a = np.asarray(coefficients, float)
    if a.ndim != 1 or not 1 <= len(a) <= MAX_DEGREE + 1 or not (np.abs(a) < 1e30).all():
        raise ValueError(
            f"`coefficients` must be 1 to {MAX_DEGREE + 1} finite numbers, the constant first."
        )
    circuit, degree = Circuit(1, steps), int(np.flatnonzero(a).max(initial=1))
    y, error = circuit.polynomial(circuit.inputs, np.append(a, 0)[: degree + 1])
    return circuit.model(y, error, "polynomial")


def cosine(frequency: float = 1, steps: int = STEPS) -> keras.Model:
    """Builds `cos(pi * frequency * x)`.

    Args:
        frequency: A number above 0 and at most 1,024.
        steps: As for `square`.

    Returns:
        A float32 model from `(batch, 1)` to `(batch, 1)`. On [-1, 1], its error is at most its
        `error_bound`.

    Example:

    ```python
    model = mcn.theory.cosine(2, steps=4)
    y = model.predict(np.array([[0.3]]), verbose=0)
    assert abs(y.item() - np.cos(0.6 * np.pi)) <= model.error_bound
    ```
    """
    return _wave(frequency, 0, steps, "cosine")


def sine(frequency: float = 1, steps: int = STEPS) -> keras.Model:
    """Builds `sin(pi * frequency * x)`.

    Args:
        frequency: A number above 0 and at most 1,024.
        steps: As for `square`.

    Returns:
        A float32 model from `(batch, 1)` to `(batch, 1)`. On [-1, 1], its error is at most its
        `error_bound`.

    Example:

    ```python
    model = mcn.theory.sine(2, steps=4)
    y = model.predict(np.array([[0.3]]), verbose=0)
    assert abs(y.item() - np.sin(0.6 * np.pi)) <= model.error_bound
    ```
    """
    return _wave(frequency, 0.5, steps, "sine")


def _wave(frequency: float, lag: float, steps: int, name: str) -> keras.Model:
    if not 0 < frequency <= MAX_FREQUENCY:
        raise ValueError(
            f"`frequency` must be above 0 and at most {MAX_FREQUENCY}. Received: {frequency=}"
        )
    circuit = Circuit(1, steps)
    return circuit.model(
        *circuit.cos_pi(plus(frequency * circuit.inputs, -lag), frequency + lag), name
    )
