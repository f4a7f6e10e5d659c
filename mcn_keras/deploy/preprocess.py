"""`data/images.py` in TensorFlow operations, so that a server sees the pixels training saw."""

import tensorflow as tf

from mcn_keras.data.images import NEARLY_WHITE
from mcn_keras.graph.pixel_range import PixelRange

TIFF_MAGICS = (b"II*\x00", b"MM\x00*")
# The bit depth and colour type in a PNG header.
SHALLOW_GREY_PNG = (b"\x01\x00", b"\x02\x00", b"\x04\x00")
DEEP_PNG = (b"\x10\x00", b"\x10\x02")
ORIENTATION_TAG = 0x0112
# Pillow's ITU-R 601 weights.
LUMA = (19595 / 65536, 38470 / 65536, 7471 / 65536)


def read_image(
    contents: tf.Tensor,
    shape: tuple[int | None, int | None, int],
    pixel_range: PixelRange | None = None,
) -> tf.Tensor:
    """An encoded file as float32 pixels: upright, on white, and stretched to `shape`."""
    height, width, channels = shape
    image = tf.cond(
        tf.io.is_jpeg(contents),
        # The default method is faster, and several grey levels away from Pillow.
        lambda: tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE"),
        lambda: _decode_deep(contents, pixel_range) if pixel_range else _decode_on_white(contents),
    )
    image = _turn_upright(image, _exif_orientation(contents))
    if channels == 1:
        image = _round(tf.reduce_sum(tf.cast(image, tf.float32) * LUMA, -1, keepdims=True))
    return tf.ensure_shape(resize(image[None], height, width)[0], shape)


def resize(images: tf.Tensor, height: int | None, width: int | None) -> tf.Tensor:
    """Pillow's bilinear resize, which rounds after the rows and again after the columns."""
    old = tf.shape(images)[1:3]
    new = tf.stack([height or old[0], width or old[1]])

    def in_two_passes() -> tf.Tensor:
        result = images
        for size in (tf.stack([old[0], new[1]]), new):
            result = _round(tf.image.resize(result, size, "bilinear", antialias=True))
        return result

    resized = tf.cond(tf.reduce_all(old == new), lambda: tf.cast(images, tf.float32), in_two_passes)
    return tf.ensure_shape(resized, (None, height, width, images.shape[-1]))


def _round(values: tf.Tensor) -> tf.Tensor:
    # Exact halves go up, as in Pillow, even where float32 has left them just short.
    return tf.floor(values + 0.5001)


def scaled(values: tf.Tensor, pixel_range: PixelRange) -> tf.Tensor:
    low, high = pixel_range
    return (tf.cast(values, tf.float32) - low) * (255 / (high - low))


def _decode_deep(contents: tf.Tensor, pixel_range: PixelRange) -> tf.Tensor:
    def decode() -> tf.Tensor:
        image = scaled(tf.io.decode_png(contents, 3, tf.uint16), pixel_range)
        return tf.cast(tf.round(tf.clip_by_value(image, 0, 255)), tf.uint8)

    is_deep = tf.reduce_any(tf.strings.substr(contents, 24, 2) == DEEP_PNG)
    is_png = tf.strings.substr(contents, 1, 3) == b"PNG"
    return tf.cond(is_png & is_deep, decode, lambda: _decode_on_white(contents))


def _decode_on_white(contents: tf.Tensor) -> tf.Tensor:
    # Asked for an alpha channel, TensorFlow garbles grey PNGs of under 8 bits.
    is_shallow_grey = tf.reduce_any(tf.strings.substr(contents, 24, 2) == SHALLOW_GREY_PNG)
    image = tf.cond(
        (tf.strings.substr(contents, 1, 3) == b"PNG") & ~is_shallow_grey,
        lambda: tf.io.decode_png(contents, 4),
        lambda: tf.io.decode_image(contents, expand_animations=False),
    )

    def blend() -> tf.Tensor:
        colour, alpha = tf.split(tf.cast(image, tf.float32), [3, 1], axis=-1)
        on_white = _round(255 + (colour - 255) * alpha / 255)
        vanishes = tf.reduce_min(on_white) >= NEARLY_WHITE
        return tf.cast(tf.where(vanishes, _round(colour * alpha / 255), on_white), tf.uint8)

    def opaque() -> tf.Tensor:
        return tf.broadcast_to(image, tf.concat([tf.shape(image)[:2], [3]], 0))

    return tf.ensure_shape(tf.cond(tf.shape(image)[-1] == 4, blend, opaque), (None, None, 3))


def _turn_upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn() -> tf.Tensor:
        turned = tf.cond(orientation >= 5, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
        reversed_axes = tf.constant([[0, 0], [0, 1], [1, 1], [1, 0]])[(orientation - 1) % 4]
        return tf.reverse(turned, tf.where(reversed_axes)[:, 0])

    upright = tf.cond((orientation >= 2) & (orientation <= 8), turn, lambda: image)
    return tf.ensure_shape(upright, (None, None, 3))


def _exif_orientation(contents: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, or 0. JPEG, PNG and WebP all embed EXIF as a small TIFF file."""
    # Each container's marker, and the bytes between it and the TIFF header.
    markers = ((b"Exif\x00\x00", 0), (b"eXIf", 0), (b"EXIF", 4))
    tiff = tf.constant(b"")
    for marker, gap in markers:
        parts = tf.strings.split(contents, marker, maxsplit=1)
        after = tf.strings.reduce_join(parts[1:]) + b"\x00" * gap
        candidate = tf.strings.substr(after, gap, 2**16)
        is_tiff = tf.reduce_any(tf.strings.substr(candidate, 0, 4) == TIFF_MAGICS)
        tiff = tf.where(is_tiff & (tiff == b""), candidate, tiff)
    data = tf.cast(tf.io.decode_raw(tiff + b"\x00", tf.uint8), tf.int32)
    little_endian = data[0] == ord("I")

    def short_at(offset: tf.Tensor) -> tf.Tensor:
        first, second = (tf.gather(data, tf.minimum(offset + i, tf.size(data) - 1)) for i in (0, 1))
        return tf.where(little_endian, first + 256 * second, 256 * first + second)

    # The directory's 32-bit offset fits its low half, since an EXIF segment is under 64 KiB.
    directory = short_at(tf.where(little_endian, 4, 6))
    entries = directory + 2 + 12 * tf.range(short_at(directory))
    values = tf.where(short_at(entries) == ORIENTATION_TAG, short_at(entries + 8), 0)
    return tf.reduce_max(tf.concat([values, [0]], 0))
