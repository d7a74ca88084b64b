"""What planning produces, as plain data, and the devices and Tritons that it plans for."""
