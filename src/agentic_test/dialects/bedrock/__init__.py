"""Amazon Bedrock, and its Converse and InvokeModel APIs."""
