"""The types of what Keras layers take and give."""

from collections.abc import Callable
from typing import Any

import keras

# Its class is the backend's, and the backends share no base class.
type Tensor = Any
type Config = dict[str, Any]
type Nonlinearity = Callable[[Tensor], Tensor]
type Activation = Nonlinearity | str | None
type Initializer = keras.initializers.Initializer | str
type Regularizer = keras.regularizers.Regularizer | str | None
type Constraint = keras.constraints.Constraint | str | None
