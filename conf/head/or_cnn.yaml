name: or_cnn
