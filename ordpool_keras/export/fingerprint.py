"""The checksum of exported files, as in custom_ops/bindings/fingerprint.h."""


def compute_fingerprint(data: bytes) -> bytes:
    """Returns the 64-bit FNV-1a hash of `data`, little-endian."""
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return value.to_bytes(8, "little")
