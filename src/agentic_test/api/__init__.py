"""The functions with which users open a cassette or read one."""
