"""A store in an S3 bucket, whose one atomic step is to create an object if it is absent."""
