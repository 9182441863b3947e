name: quantity
