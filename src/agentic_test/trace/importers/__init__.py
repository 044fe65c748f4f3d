"""Read the traces of production: OpenTelemetry exports and message logs."""
