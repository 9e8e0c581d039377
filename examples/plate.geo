// A square plate with a hole. To mesh it: gmsh -2 plate.geo
SetFactory("OpenCASCADE");
Rectangle(1) = {-1, -1, 0, 2, 2};
Disk(2) = {0, 0, 0, 0.3};
BooleanDifference(3) = {Surface{1}; Delete;}{Surface{2}; Delete;};
hole() = Curve In BoundingBox{-0.4, -0.4, -1, 0.4, 0.4, 1};
edge() = Curve{:};
edge() -= hole();
Physical Curve("edge") = {edge()};
Physical Curve("hole") = {hole()};
Physical Surface("plate") = {3};
Mesh.MeshSizeMax = 0.15;
Mesh.MeshSizeFromCurvature = 160;
