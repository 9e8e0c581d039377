! The fields stay in an OpenACC data region, and host_data gives the network their device addresses.
program ensemble
  use, intrinsic :: iso_fortran_env, only: real64
  use closure
  implicit none

  integer, parameter :: K = 8, members = 128, n = K*members, steps = 100
  real(real64), parameter :: F = 18, dt = 0.005_real64
  real(real64), dimension(n) :: X, half, U
  type(closure_t) :: net
  character(len=500) :: message
  integer :: i, step, status

  X = [(3 + 5*sin(real(i, real64)**2), i=1, n)]
  !$acc data copy(X) create(half, U)
  call net%open(device="cuda", stat=status, errmsg=message)  ! in the region, so on the GPU that OpenACC has chosen
  if (status /= 0) error stop trim(message)
  do step = 1, steps
    call add_tendency(half, dt/2, X, U, first=.true.)
    call add_tendency(X, dt, half, U, first=.false.)
  end do
  call net%close()
  !$acc end data
  print '(2(a, f0.4))', "mean ", sum(X)/n, ", deviation ", sqrt(sum((X - sum(X)/n)**2)/n)

contains

  ! U is an argument, since gfortran 12 ignores use_device for a variable of the enclosing program.
  subroutine add_tendency(next, h, at, U, first)
    real(real64), intent(inout) :: next(n), U(n)
    real(real64), intent(in) :: h, at(n)
    logical, intent(in) :: first
    integer :: i, ring

    !$acc host_data use_device(at, U)
    call net%predict(at, U)
    !$acc end host_data
    call net%wait()  ! or give the network OpenACC's stream, with set_stream

    !$acc parallel loop present(next, at, U) private(ring)
    do i = 1, n
      ring = i - modulo(i - 1, K)
      next(i) = merge(at(i), next(i), first) + h*(F - at(i) - U(i) + &
                at(ring + modulo(i - 2, K))*(at(ring + modulo(i, K)) - at(ring + modulo(i - 3, K))))
    end do
  end subroutine
end program
