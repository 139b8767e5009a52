"""Files, arrays and data frames as unbroken stretches of signal, with their labels."""
