name: corn
