name: coral
