defaults:
  - serve_schema
  - quiet
  - _self_

token: ${oc.env:CORAL_TOKEN,null}

hydra:
  help:
    template: |
      Put a model behind HTTP, with a page for people and an endpoint for programs.

        coral-lightning serve model=outputs/my-run
        coral-lightning serve model=model.onnx host=0.0.0.0 port=8080
        curl -F files=@photo.jpg http://127.0.0.1:8000/predict

      model  A run directory, a checkpoint or an ONNX file. A list of runs or checkpoints is an ensemble.
      host   The address to listen on. The default, 127.0.0.1, lets only this machine in. Any other needs a token.
      port   The default is 8000.
      token  The token that clients must send. By default it is CORAL_TOKEN, or else a new one that is printed.

      These keys work as in predict: level, intervals, white_level, flip, precision, device, decoding, plugins.
      This command needs the web extra.
