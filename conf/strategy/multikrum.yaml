name: multikrum
