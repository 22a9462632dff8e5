# coral, or with init the parent model's head.
name: null
