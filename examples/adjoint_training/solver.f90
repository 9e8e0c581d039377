! A reaction-diffusion solver learns its reaction term, which it never sees, from snapshots of the field. The loss is
! many time steps away from the network, so the solver runs its own adjoint: vjp carries it back through each step,
! and backward gives that step's share of the weights' gradient.
!
!     make
!
!     the adjoint and finite differences differ by 5.5E-11
!     loss 2.2E-01 before training, 9.3E-05 after
!     the reaction's largest error is 0.095
program solver
  use, intrinsic :: iso_fortran_env, only: real64
  use closure
  implicit none

  integer, parameter :: cells = 100, steps = 40, between = 10, updates = 1000
  real(real64), parameter :: pi = acos(-1.0_real64), dt = 0.025_real64, diffusion = 0.2_real64  ! in cells**2 a step
  real(real64) :: u(1, cells, 0:steps), observed(1, cells, 0:steps), learned(1, cells)
  real(real64) :: gradient(closure_gradient_size), before
  type(closure_t) :: net
  integer :: update, i, n

  observed(1, :, 0) = [(0.9_real64*sin(2*pi*i/cells) + 0.3_real64*cos(6*pi*i/cells), i=1, cells)]
  do n = 1, steps
    observed(:, :, n) = diffused(observed(:, :, n - 1)) + dt*reaction(observed(:, :, n - 1))
  end do

  call net%open()
  call check_gradient()
  before = loss()
  do update = 1, updates
    call adjoint(gradient)
    call net%apply(gradient, 1)  ! apply divides by this count, and the loss is a mean already
  end do
  print '(2(a, es7.1), a)', "loss ", before, " before training, ", loss(), " after"
  call net%predict(observed(:, :, 0), learned)
  print '(a, f5.3)', "the reaction's largest error is ", maxval(abs(learned - reaction(observed(:, :, 0))))
  call net%close()

contains

  ! The truth, which only makes the snapshots.
  elemental real(real64) function reaction(field)
    real(real64), intent(in) :: field
    reaction = field - field**3
  end function

  ! One step of diffusion on a ring. It is symmetric, and so its own adjoint.
  pure function diffused(field)
    real(real64), intent(in) :: field(1, cells)
    real(real64) :: diffused(1, cells)
    diffused = field + diffusion*(cshift(field, 1, 2) - 2*field + cshift(field, -1, 2))
  end function

  ! Runs the solver with its closure, and keeps every step for the adjoint.
  subroutine forward()
    real(real64) :: source(1, cells)
    integer :: n
    u(:, :, 0) = observed(:, :, 0)
    do n = 1, steps
      call net%predict(u(:, :, n - 1), source)
      u(:, :, n) = diffused(u(:, :, n - 1)) + dt*source
    end do
  end subroutine

  ! The mean square error of each snapshot, added up.
  real(real64) function loss()
    call forward()
    loss = sum((u(:, :, ::between) - observed(:, :, ::between))**2)/cells
  end function

  ! The gradient of the loss in the weights. At each step n, lambda is its gradient in u(:, :, n).
  subroutine adjoint(total)
    real(real64), intent(out) :: total(closure_gradient_size)
    real(real64) :: lambda(1, cells), through_closure(1, cells), share(closure_gradient_size)
    integer :: n, rows
    call forward()
    total = 0
    lambda = 0
    do n = steps, 1, -1
      if (mod(n, between) == 0) lambda = lambda + 2*(u(:, :, n) - observed(:, :, n))/cells
      call net%backward(u(:, :, n - 1), dt*lambda, share, rows)
      call net%vjp(u(:, :, n - 1), dt*lambda, through_closure)
      total = total + share
      lambda = diffused(lambda) + through_closure
    end do
  end subroutine

  ! Central differences in every weight. The flat gradient has the arrays in the order of closure.h's list.
  subroutine check_gradient()
    character(*), parameter :: names(4) = [character(22) :: "params/layers/0/bias", "params/layers/0/kernel", &
                                           "params/layers/2/bias", "params/layers/2/kernel"]
    integer, parameter :: sizes(4) = [16, 16, 1, 16]
    real(real64), parameter :: h = 1e-5_real64
    real(real64), allocatable :: weights(:), nudge(:), differences(:)
    real(real64) :: above, below, error
    integer :: array, i, j
    allocate (differences(0))
    do array = 1, size(names)
      weights = spread(0.0_real64, 1, sizes(array))
      call net%get_state(trim(names(array)), weights)
      do i = 1, size(weights)
        nudge = merge(h, 0.0_real64, [(j == i, j=1, size(weights))])
        call net%set_state(trim(names(array)), weights + nudge)
        above = loss()
        call net%set_state(trim(names(array)), weights - nudge)
        below = loss()
        differences = [differences, (above - below)/(2*h)]
      end do
      call net%set_state(trim(names(array)), weights)
    end do
    call adjoint(gradient)
    error = norm2(gradient - differences)/norm2(differences)
    print '(a, es7.1)', "the adjoint and finite differences differ by ", error
    if (error > 1e-7_real64) error stop "The adjoint is wrong."
  end subroutine
end program
