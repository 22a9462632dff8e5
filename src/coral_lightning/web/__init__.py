"""The two pages: `serve` puts a model behind HTTP, and `label` takes a folder of images to a table."""
