! The loops of inline_loops.c in Fortran, against the forward pass written with its intrinsics.
include 'eddy_inline.f90'
include 'pointwise_inline.f90'

module loops
  use, intrinsic :: iso_c_binding, only: c_float, c_long
  use eddy_inline
  use pointwise_inline
  implicit none
contains

subroutine pointwise_module(n, w, x, y) bind(c)
  integer(c_long), value :: n
  real(c_float) :: w(13), x(1, n), y(1, n)
  integer(c_long) :: i
  do concurrent (i = 1:n)
    call pointwise_eval(w, x(:, i), y(:, i))
  end do
end subroutine

subroutine pointwise_intrinsics(n, w, x, y) bind(c)
  integer(c_long), value :: n
  real(c_float) :: w(13), x(n), y(n)
  integer(c_long) :: i
  do concurrent (i = 1:n)
    y(i) = w(9) + sum(w(10:13) * tanh(w(5:8) * x(i) + w(1:4)))
  end do
end subroutine

subroutine eddy_module(n, w, x, y) bind(c)
  integer(c_long), value :: n
  real(c_float) :: w(623), x(27, n), y(3, n)
  integer(c_long) :: i
  do concurrent (i = 1:n)
    call eddy_eval(w, x(:, i), y(:, i))
  end do
end subroutine

subroutine eddy_intrinsics(n, w, x, y) bind(c)
  integer(c_long), value :: n
  real(c_float) :: w(623), x(27, n), y(3, n), a(20, 27), b(3, 20), h(20)
  integer(c_long) :: i
  a = reshape(w(21:560), shape(a))
  b = reshape(w(564:), shape(b))
  do i = 1, n
    h = matmul(a, x(:, i))
    h = max(h + w(1:20), 0.0)
    y(:, i) = matmul(b, h)
    y(:, i) = y(:, i) + w(561:563)
  end do
end subroutine

end module loops
