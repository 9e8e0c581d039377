! The same stencil in Fortran. Including the module's source, with -finline-limit, lets gfortran inline it in the loop.
include 'reaction_inline.f90'

program diffuse
  use reaction_inline, only: reaction_eval, reaction_weights
  implicit none
  integer, parameter :: points = 1000, steps = 500
  real :: u(0:points), reaction(points - 1)
  integer :: i, n

  u = [(0.1 * sin(6.2831853 * i / points), i = 0, points)]
  do n = 1, steps
    do concurrent (i = 1:points - 1)
      call reaction_eval(reaction_weights, u(i:i), reaction(i:i))
    end do
    u(1:points - 1) = u(1:points - 1) + 0.2 * (u(:points - 2) - 2 * u(1:points - 1) + u(2:)) + 0.01 * reaction
  end do
  print '(a, f6.4, a, f7.4)', 'u(0.25) = ', u(points / 4), ', u(0.75) = ', u(3 * points / 4)
end program diffuse
