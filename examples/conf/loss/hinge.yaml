name: my_lab.losses.hinge
nll_scope: response
margin: 1.0
squared: false
