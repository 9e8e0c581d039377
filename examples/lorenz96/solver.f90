! The slow half of Lorenz-96, closed by the network. For each start on standard input, it prints a forecast.
program solver
  use, intrinsic :: iso_fortran_env, only: real64
  use closure
  implicit none

  integer, parameter :: K = 8, steps = 100
  real(real64), parameter :: F = 18, dt = 0.01_real64
  real(real64), dimension(K) :: X, k1, k2, k3, k4
  type(closure_t) :: net
  integer :: step, status

  call net%open()
  do
    read (*, *, iostat=status) X
    if (status /= 0) exit
    do step = 1, steps
      k1 = tendency(X)
      k2 = tendency(X + dt/2*k1)
      k3 = tendency(X + dt/2*k2)
      k4 = tendency(X + dt*k3)
      X = X + dt/6*(k1 + 2*k2 + 2*k3 + k4)
      print '(*(es25.17))', X
    end do
  end do
  call net%close()

contains

  function tendency(X)
    real(real64), intent(in) :: X(K)
    real(real64) :: tendency(K), U(K)
    call net%predict(X, U)  ! K rows of one number: double precision, around a float32 network
    tendency = cshift(X, -1)*(cshift(X, 1) - cshift(X, -2)) - X + F - U
  end function
end program
