"""`QuantizedWeight`: making its packed rows, and holding them on a device."""
