"""Several IPUs: pipelines, replicas and streaming memory."""
