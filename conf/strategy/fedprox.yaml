name: fedprox
